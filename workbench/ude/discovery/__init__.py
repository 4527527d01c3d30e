"""The search for a formula that can stand in for a network."""
