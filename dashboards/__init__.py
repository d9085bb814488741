"""Generates the Grafana dashboards and the alert rules that stand beside this code."""
