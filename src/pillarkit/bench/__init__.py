"""Measuring detectors on this machine."""
