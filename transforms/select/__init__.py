"""The steps that compare documents: holding out, deduplicating, budgets and shuffling."""
