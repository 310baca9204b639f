"""The parts of serving_speed.py."""
