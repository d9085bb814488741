"""JSON Schema as EBNF.

xgrammar's own translation skips keywords in silence and lets raw control characters and quotes into strings. Here a
keyword is either turned into rules or refused, and the grammar may be narrower than the schema but never wider.
"""
