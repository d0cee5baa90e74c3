"""SQL: tables, transactions and queries. It returns records, never rows."""
