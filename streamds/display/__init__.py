"""How values and tables are shown to a person."""
