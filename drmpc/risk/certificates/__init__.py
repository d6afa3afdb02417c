"""Certificates: the worst-case risk of each constraint at each step."""
