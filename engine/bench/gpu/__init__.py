"""Everything that only a GPU can show, in one command that needs no network: checks first, then speed."""
