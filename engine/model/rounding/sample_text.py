"""The text on which a model shows what its matrices multiply. It is varied, so that no topic shapes the rounding."""

_FIRST = """\
User: My sourdough keeps coming out flat. What am I doing wrong?
Assistant: There are three likely causes:

1. **A weak starter.** It should double within six hours of feeding. If it doesn't, feed it twice a day for a week.
2. **Too much proofing.** Press the dough gently; the dent ought to spring back slowly.

I hope this helps! Let me know how your next loaf turns out.

```python
import os
from collections import Counter

def largest_files(root: str, limit=10):
    \"\"\"Return the biggest files under a directory.\"\"\"
    sizes = {}
    for folder, _, names in os.walk(root):
        for name in names:
            if not name.startswith("."):
                sizes[name] = os.path.getsize(f"{folder}/{name}")
    return Counter(sizes).most_common(limit)
```

The harbour was rebuilt in 1874, after a storm destroyed most of the fishing fleet. Under Governor Elena Marchetti, \
trade with Portugal and West Africa grew rapidly, although the population (then about 23,500) remained poor. \
Historians still disagree about whether the railway caused the decline or merely hastened it.

A tank holds 360 liters and drains at 15 liters per minute. After 8 minutes, 360 - 15 * 8 = 240 liters remain, which \
is 2/3 of the total. To solve $x^2 - 5x + 6 = 0$, we factor it as $(x - 2)(x - 3)$. Therefore, the answer is 2 or 3.

{"id": 4096, "customer": {"name": "Priya Nair", "email": "priya@example.com"}, "tags": ["urgent"], "paid": false}

"You're late again," she whispered, without looking up. Rain ran down the window, and somewhere below a dog had begun \
to bark. He wanted to explain everything, but the words would not come.
"""

_SECOND = """\
Die Regierung hat am Dienstag ein neues Gesetz beschlossen. Nous avons passé l'été chez mes grands-parents. \
¿Dónde está la estación más cercana? 今天的天气很好，我们去公园散步吧。

Enzymes are proteins that speed up chemical reactions by lowering their activation energy. When the temperature rises \
too far, however, their structure changes and the cell can no longer regulate its metabolism. In a randomized trial, \
patients who received the drug had significantly lower blood pressure than the control group.

Dear Mr. Okafor,

Thank you for your message. Unfortunately, we cannot approve a refund until the signed contract has been returned. \
Could we schedule a call for Thursday at 3:30 pm?

Best regards,
Hannah

const total = items.filter((item) => item.price > 0).reduce((a, b) => a + b.price, 0);
for (int i = 0; i < n; i++) { printf("%d\\n", values[i]); }
SELECT city, COUNT(*) FROM orders WHERE year = 2021 GROUP BY city;

Shares fell 4.2% on Monday after the company said that it would cut 1,300 jobs, citing weak demand and higher interest \
rates. Police confirmed that two people were arrested outside the stadium, where United had won the final in extra time.

## Summary

Overall, it is important to weigh the benefits of artificial intelligence against risks such as bias and the loss of \
privacy. For example, a teacher might use it to plan lessons, while students learn to question what they read.

- Day 1: Explore the old town, visit the art museum and enjoy live music by the river.
- Day 2: Hike through the forest to a stunning view of the mountains.

User: If every cat in the room is black and Tom is not black, can Tom be one of those cats? Explain why.
Assistant: No, because that would contradict the first statement. In other words, he must be either somewhere else or \
a different kind of animal. Philosophers call this form of argument valid, since its conclusion follows from the \
premises.

To fix the error, open the configuration file, set `timeout` to a larger value, and restart the server. This function \
takes a sorted list and uses binary search, so its time complexity is O(log n).
"""

SAMPLE_TEXTS = _FIRST, _SECOND
"""Each is a sequence of its own, and about one pass long."""
