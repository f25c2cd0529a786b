"""How ranks find each other, pass work around and agree. Tensors travel as tensors, never as pickles."""
