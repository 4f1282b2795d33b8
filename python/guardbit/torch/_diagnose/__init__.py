"""A PyTorch model as the subject of a diagnosis. subject.py joins the parts."""
