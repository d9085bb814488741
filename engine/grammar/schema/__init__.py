"""JSON Schema as rules.

Both libraries have a translation of their own. xgrammar's skips keywords in silence, and llguidance's refuses a fifth
of real schemas and lets dates such as 2023-02-29 through. Here a keyword is enforced, refused or reported as waived.
The grammar fixes the layout, and leaves every string and number that the schema allows.
"""
