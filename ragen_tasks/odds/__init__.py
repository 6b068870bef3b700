"""How often players without a model win: at random, by one fixed plan, and at best."""
