from collections import Counter

from benchmarks.footprint import Sample, role, table


def test_a_raylet_is_not_taken_for_the_children_that_its_command_line_names():
    assert role("/ray/raylet --dashboard_agent_command=python /ray/dashboard/agent.py") == "raylet"
    assert role("python /ray/dashboard/agent.py") == "dashboard agent"
    assert role("ray::ServeReplica:forerun:Router") == "router"
    assert role("cat") == "others"


def test_the_table_has_medians_and_a_zero_for_a_process_that_one_command_lacks():
    old = [Sample(seconds, 3, Counter(worker=size, router=50)) for seconds, size in ((9, 100), (1, 900), (2, 200))]
    rows = table({"old": old, "new": [Sample(1, 2, Counter(worker=150))]}).splitlines()
    assert rows[2:] == [
        "| worker | 200 | 150 |",
        "| router | 50 | 0 |",
        "| **all, MiB** | 250 | 150 |",
        "| processes | 3 | 2 |",
        "| seconds until ready | 2.0 | 1.0 |",
    ]
