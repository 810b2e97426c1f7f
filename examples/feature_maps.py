"""What four edge filters see in a few images. Writes feature_maps.png."""

import numpy as np
from PIL import Image

import cudnnwrap as cw
import layers

across, slanted = np.outer([1, 2, 1], [-1, 0, 1]), np.array([[0, 1, 2], [-1, 0, 1], [-2, -1, 0]])
filters = np.stack([across, across.T, slanted, slanted[::-1]])[:, None].astype(np.float32)
images = layers.data.sample()[1].images[:3]

with cw.Handler():
    x = cw.tensor(images) / 255
    maps = cw.to_images(cw.conv2d(x, filters, padding=1))  # blue is negative, red is positive
    rows = [[cw.to_image(sample), *its_maps] for sample, its_maps in zip(x, maps)]

sheet = Image.new("RGB", (29 * len(rows[0]) + 1, 29 * len(rows) + 1), "grey")
for top, row in enumerate(rows):
    for left, image in enumerate(row):
        sheet.paste(image, (29 * left + 1, 29 * top + 1))
sheet.resize((sheet.width * 4, sheet.height * 4), Image.Resampling.NEAREST).save("feature_maps.png")
print("Wrote feature_maps.png")
