"""The engine's compiled code. `layout` describes the memory that all of it works on."""
