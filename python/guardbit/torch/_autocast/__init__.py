"""A PyTorch model under a recipe. emulation.py joins the parts."""
