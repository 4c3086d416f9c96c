"""Looking at data: columns, tables, previews, profiles, and how they are shown."""
