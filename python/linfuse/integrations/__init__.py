"""linfuse inside other engines. Each uses only its public names."""
