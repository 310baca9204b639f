"""The parts of expert_speed.py."""
