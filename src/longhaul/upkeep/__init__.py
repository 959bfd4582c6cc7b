"""Looking after a store: how its tasks stand, why they run, what is damaged, and what can go."""
