"""Colours that stay apart under common colour blindness: scales after ColorBrewer, lines after Okabe and Ito."""

SCALES = {
    "cosine": [(178, 24, 43), (239, 138, 98), (247, 247, 247), (103, 169, 207), (33, 102, 172)],
    "conflict": [(253, 219, 199), (239, 138, 98), (178, 24, 43)],
    "agreement": [(209, 229, 240), (103, 169, 207), (33, 102, 172)],
    "usage": [(255, 255, 217), (199, 233, 180), (65, 182, 196), (34, 94, 168), (8, 29, 88)],
    # It starts with some colour, or a small but clear divergence would pass for a grey cell.
    "distance": [(231, 200, 240), (194, 145, 215), (140, 80, 175), (64, 0, 90)],
}
LINES = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222"]
