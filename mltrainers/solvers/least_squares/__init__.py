"""Ordinary and ridge least squares. ``select_solver`` plans a fit, and ``solve`` runs the plan."""
