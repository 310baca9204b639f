"""The parts of fit_cost_models.py."""
