"""Replays a later log in closed loop, and says how far it lies from the fitted one."""
