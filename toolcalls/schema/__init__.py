"""JSON Schema: validation, types, and a normal form for grammars."""
