"""Pictures with a class for each pixel: `MaskDataset`, and `load_masks`, which reads folders."""

import os
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

import cudnnwrap as cw
from layers.data.augmentation import (
    Augment,
    Augmentation,
    augmentation_steps,
    needs_full_pictures,
)
from layers.data.dataset import PictureData, class_names
from layers.data.errors import DataError, reading
from layers.data.finishing import IGNORED
from layers.data.images import (
    LazyArray,
    LazyImages,
    PictureOptions,
    at_their_depth,
    checksum,
    chunks,
    with_shape,
)
from layers.data.mask_classes import Ignore, MaskClasses, MaskCoding, MaskOptions, MaskSummary
from layers.data.mask_files import MaskFile, read_mask
from layers.data.mask_pairs import find_pairs
from layers.data.preprocessing import (
    Depth,
    PerChannel,
    Region,
    Size,
    resized_mask,
)
from layers.data.protocol import Batch
from layers.data.raw import RawSplit, split_off_test
from layers.data.splits import SplitNames, checked_splits
from layers.data.threads import in_threads
from layers.state import Array


class LazyMasks(LazyArray):
    """Like an (N, H, W) array of labels that decodes and resizes the files it is asked for."""

    def __init__(self, paths: Array, size: tuple[int, int], coding: MaskCoding) -> None:
        super().__init__(paths, size, np.int8 if len(coding.classes) <= 128 else np.int32)
        self._size, self.coding = size, coding

    def _row(self, sample: int, region: Region | None) -> Array:
        mask = read_mask(path := self.sources[sample])
        return self.coding.decode(mask, resized_mask(mask.values, *self._size, region), path)


class MaskDataset(PictureData):
    """Pictures with a class for each pixel. `load_masks` makes these from files.

    A batch holds images as that of a `Dataset` does, and int64 masks of shape (n, H, W). Each
    argument is also an attribute, and `len` gives the number of samples.

    Args:
        images: uint8 or uint16, of shape (N, C, H, W). The array is not copied.
        masks: integers of shape (N, H, W), each an index into `classes`, or -100 for a pixel that
            `cw.cross_entropy` is to ignore. The array is not copied.
        classes: the names of the classes; by default "0", "1" and so on, up to the highest label.
        mean, std: of pixels from 0 to 1, as in `Dataset`.
        augment: as in `Dataset`. Masks move with their pictures, and what "crop" brings in is -100.
            A function is `function(image, mask, generator)`, and returns both.

    Example:
        >>> images, masks = np.zeros((6, 3, 8, 8), np.uint8), np.ones((6, 8, 8), np.uint8)
        >>> data = layers.data.MaskDataset(images, masks, ["sky", "sea"])
        >>> [part.shape for part in next(data.batches(4))]
        [(4, 3, 8, 8), (4, 8, 8)]
    """

    _has_masks = True

    def __init__(
        self,
        images: ArrayLike | LazyImages,
        masks: ArrayLike | LazyMasks,
        classes: Sequence[str] | None = None,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        *,
        augment: Augment = False,
    ) -> None:
        super().__init__(images, mean, std, augment)
        self.masks = masks if isinstance(masks, LazyMasks) else np.asarray(masks)
        shape = len(self), *self.images.shape[2:]
        if self.masks.shape != shape or self.masks.dtype.kind not in "iub":
            raise DataError(
                f"images of shape {self.images.shape} need integer masks of shape {shape}; "
                f"got {self.masks.dtype} of shape {self.masks.shape}"
            )
        if isinstance(self.masks, LazyMasks) != self.streamed:
            raise DataError("images and masks must both be streamed, or neither; use images[:]")
        if isinstance(self.masks, LazyMasks):
            classes = self.masks.coding.classes if classes is None else classes
            labels = np.arange(len(self.masks.coding.classes))
        else:
            found = np.concatenate([MaskFile(chunk).distinct() for chunk in chunks(self.masks)])
            labels = np.union1d(found[found != IGNORED], [0])
        if labels[-1] == 255 and len(labels if classes is None else classes) < 128:
            raise DataError(
                "the masks have the value 255; for pixels to ignore, use np.where(masks == 255, "
                "-100, masks.astype(np.int16)); for an object on black, masks == 255"
            )
        self.classes = class_names(classes, labels)

    def _labels(self) -> Array | LazyArray:
        return self.masks

    def _read(self, augmentation: Augmentation, own: Array, samples: Array) -> Batch:
        images, masks = augmentation.images_and_masks(self.images, self.masks, own, samples)
        if any(map(callable, self.augment)):
            class_names(self.classes, masks[masks != IGNORED])  # which checks what a function made
        return images, masks

    def _labels_checksum(self) -> int:
        if not isinstance(self.masks, LazyMasks):
            return checksum(self.masks)
        coding = self.masks.coding  # other options make other labels of the same files
        how = sorted(coding.labels.items()), coding.by_colour, coding.threshold
        return zlib.crc32(repr(how).encode(), checksum(self.masks))


def load_masks(
    pictures_folder: str | os.PathLike[str],
    masks_folder: str | os.PathLike[str] | None = None,
    *,
    size: Size | None = None,
    channels: int | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    depth: Depth | None = None,
    augment: Augment = False,
    classes: MaskClasses | None = None,
    ignore: Ignore = "auto",
    threshold: int | None = None,
    endings: Sequence[str] | None = None,
    skip_unpaired: bool = False,
    splits: SplitNames | None = None,
    seed: int = 0,
) -> tuple[MaskDataset, MaskDataset]:
    """Read a training and a test set for segmentation from folders of pictures and their masks.

    A mask has its picture's name, but for the suffix and words such as "mask" or "img". Its values
    are grey levels, palette indices or colours. Every mask is read once now, to find the classes.

    Args:
        pictures_folder: holds the pictures, at any depth, perhaps under train/ and val/.
        masks_folder: holds the masks, arranged alike. By default they are in `pictures_folder`,
            with a word such as "mask" or "labels" in their names or those of their folders.
        size, channels, mean, std, depth: how the pictures are prepared, as in `load`. Masks are cut
            alike, and resized by nearest neighbour.
        augment: for the training set's shuffled batches, as in `MaskDataset`.
        classes: the names, in the order of the masks' values; or a dict from each value or colour
            to its name, in which values with one name are one class. By default the values.
        ignore: the value or colour, or a list of them, whose pixels get the label -100; or None.
            "auto" is 255, unless that is a class, as in masks of 0 and 255.
        threshold: makes two classes of JPEG or smoothed masks: below this brightness, and the rest.
        endings: how the names of the pictures and of the masks end, where they differ otherwise,
            such as `("_left", "_ids")`. Files with other endings are left out.
        skip_unpaired: leave out pictures without a mask and masks without a picture, and not raise.
        splits: the names of the training and the test folder, or of the first alone, or "none".
        seed: chooses the test set where the data has none, which is a fifth of the pictures.

    Returns:
        The training set and the test set.

    Raises:
        DataError: if the data is damaged or ambiguous.

    Example:
        >>> from PIL import Image
        >>> for n in range(5):
        ...     Image.new("RGB", (8, 6)).save(f"{n}.jpg")
        ...     Image.new("L", (8, 6), n % 2 * 255).save(f"{n}_mask.png")
        >>> train, test = layers.data.load_masks(".", classes=["land", "water"])
        >>> train.masks.shape, len(test), np.unique(train.masks).tolist()
        ((4, 6, 8), 1, [0, 1])
    """
    seed = cw.arguments.integer(seed, "seed", least=0)
    picture_options = PictureOptions(size, channels, mean, std, depth)
    steps = augmentation_steps(augment, masks=True)
    mask_options = MaskOptions(classes, ignore, threshold)
    folder = Path(pictures_folder).expanduser()
    found = find_pairs(
        folder,
        folder if masks_folder is None else Path(masks_folder).expanduser(),
        endings,
        checked_splits(splits),
        cw.arguments.flag(skip_unpaired, "skip_unpaired"),
    )
    train, test = _two_sets([np.array(pairs, object) for pairs in found], seed)

    pairs = np.concatenate([train, test])
    mask_of = dict(zip(pairs[:, 0], in_threads(partial(_summarize, mask_options), pairs)))
    coding = mask_options.coding(list(mask_of.values()))
    shape, depth = picture_options.shape_and_depth(train[:, 0], seed)

    def check(picture: str, size: tuple[int, int]) -> None:
        _require_same_size(picture, size, mask_of[picture])

    def arrays(
        pairs: Array, depth: Depth, stream: bool
    ) -> tuple[Array | LazyImages, Array | LazyMasks]:
        images = with_shape(pairs[:, 0], shape, depth, stream=stream, check=check)
        masks = LazyMasks(pairs[:, 1], shape[1:], coding)
        return images, masks if isinstance(images, LazyImages) else masks[:]

    def datasets(depth: Depth) -> tuple[MaskDataset, MaskDataset]:
        both = arrays(train, depth, needs_full_pictures(steps))
        first = MaskDataset(*both, coding.classes, mean, std, augment=steps)
        return first, MaskDataset(*arrays(test, depth, False), first.classes, first.mean, first.std)

    return at_their_depth(datasets, depth)


def _two_sets(splits: list[Array], seed: int) -> list[Array]:
    """The training and the test pairs. Without the second, they are split off the first."""
    if len(splits) == 2:
        return splits
    (pairs,) = splits
    if len(pairs) < 2:
        raise DataError(f"{pairs[0, 0]} is the only picture, so none can be set aside for testing")
    return [side.pictures for side in split_off_test(RawSplit(pairs, np.zeros(len(pairs))), seed)]


def _summarize(options: MaskOptions, pair: Array) -> MaskSummary:
    """Read the mask of a pair of paths, and check its size against the picture's header."""
    picture, mask = pair[0], options.summarize(pair[1])
    # Until the picture is decoded, it is not known whether EXIF data swaps its sides.
    with reading(Path(picture)), Image.open(picture) as header:
        if sorted(header.size) != sorted(mask.size):
            _require_same_size(picture, header.size, mask)
    return mask


def _require_same_size(picture: str, size: tuple[int, int], mask: MaskSummary) -> None:
    if size == mask.size:
        return
    remedy = "resize the mask by nearest neighbour, if it shows the same view"
    if size == mask.size[::-1]:
        remedy = (
            "each is turned as its own EXIF data says; if the mask was drawn on the picture as it "
            "is stored, remove the picture's EXIF orientation, or give the mask the same"
        )
    raise DataError(
        f"{picture} is {size[0]} wide and {size[1]} high, and its mask {mask.path} is "
        f"{mask.size[0]} wide and {mask.size[1]} high; {remedy}"
    )
