"""Three small pairs of images, and an index of crops that goes back and forth among them."""

import numpy as np

HEADER = "index,image,x,y,width,height,bkg"
ROWS = [(n, f"é{n % 3}.npz", n, 9 - n, 2, 3, 100 + n / 2) for n in range(8)]


def image(folder, name):
    first = 200 * int(name[1]) + 1000 * (folder == "real")
    return np.arange(first, first + 9 * 12, dtype=np.uint16).reshape(9, 12)


def expected(row):
    _, name, x, y, width, height, background = row
    return {f: image(f, name)[x : x + width, y : y + height] - background for f in ("fake", "real")}


def write_images(root):
    for folder in ("fake", "real"):
        (root / folder).mkdir(parents=True)
        for name in {row[1] for row in ROWS}:
            np.savez_compressed(root / folder / name, frame=image(folder, name), channels=[1, 2])
    lines = [HEADER, *(",".join(map(str, row)) for row in ROWS)]
    (root / "index.csv").write_text("\n".join(lines) + "\n")
    return root / "index.csv"
