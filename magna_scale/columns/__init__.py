"""From a table's columns to numbers: a class for each kind, fitted once and then kept in the schema."""
