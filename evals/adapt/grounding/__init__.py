"""Visual grounding: finding the box that a phrase describes, with a head on frozen features or with HiVG."""
