// How attention's rows are shared out, and what each of them sees.
#pragma once

#include "vector.h"

namespace forerun {
namespace {

// A row sees the positions from `begin` to `end`. Those from `turn` on are its detour, and lie at `places`.
struct Sight {
  Index begin, turn, end;
  const int32_t* places;

  Index place(Index position) const { return places[position - turn]; }
};

Sight sight_of(const Attend& op, Index row) {
  Index end = op.rows.positions[row] + 1, length = detour_length(op.rows, row);
  Index begin = op.window ? max<Index>(0, end - op.window) : 0, turn = max(begin, end - length);
  return {begin, turn, end, length ? op.rows.detours[row].places + length - (end - turn) : nullptr};
}

// Rows at consecutive places of one sequence.
struct Bundle {
  Index first_row, rows;
  Index begin, end;  // of the positions that some row sees
  Index straight;    // the end of those that some row sees at their own places
  Index reach;       // the end of the rows' places
};

// One task's part of the work.
struct Share {
  Bundle bundle;
  Index head;
};

Bundle bundle_of(const Attend& op, Index row) {
  Sight sight = sight_of(op, row);
  return {row, 1, sight.begin, sight.end, sight.turn, own_place(op.rows, row) + 1};
}

// Cuts the batch into bundles of at most `limit` rows. Returns how many.
Index find_bundles(const Attend& op, Index limit, Bundle* bundles) {
  Index found = 0;
  for (Index row = 0; row < op.queries.rows; ++row) {
    Bundle own = bundle_of(op, row);
    if (row > 0 && op.rows.sequences[row] == op.rows.sequences[row - 1]) {
      Bundle& last = bundles[found - 1];
      if (own.reach == last.reach + 1 && last.rows < limit) {
        last = {last.first_row,
                last.rows + 1,
                min(last.begin, own.begin),
                max(last.end, own.end),
                max(last.straight, own.straight),
                own.reach};
        continue;
      }
    }
    bundles[found++] = own;
  }
  return found;
}

}  // namespace
}  // namespace forerun
