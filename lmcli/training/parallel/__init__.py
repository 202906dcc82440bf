"""How the ranks of a run hold its weights, and sum its gradients."""
