"""c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].

Each of those is any number of strided axes, except the columns. So this is every matrix product,
and every direction of a convolution on a padded input. This file divides the work; the routines
that do it take every extent and stride at run time.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cudnnwrap.base.enums import DataType
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import tiles, words
from cudnnwrap.cpu.llvm.axes import REPEATS, Axis, merged, positions
from cudnnwrap.cpu.llvm.builder import SIZES
from cudnnwrap.cpu.llvm.epilogue import NO_EPILOGUE, EpilogueNumbers
from cudnnwrap.cpu.llvm.gemm_routines import (
    BY_DEPTH,
    BY_ROWS,
    IN_PLACE,
    MAX_BLOCK_DEPTH,
    MAX_ROWS_PER_ITEM,
    ROWS_PER_STRIP,
    Blocking,
    tiled_product,
)
from cudnnwrap.cpu.llvm.gemm_variants import (
    all_panels,
    dot_products,
    grouped_product,
    sum_of_partials,
)
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, count_parts
from cudnnwrap.cpu.llvm.words import Types
from cudnnwrap.cpu.operation import Workspace
from cudnnwrap.cpu.threads import Job

_MIN_MULTIPLICATIONS_PER_PART = 1 << 19
_MIN_PARTIALS_PER_PART = 1 << 15
_MAX_STRIDED_BLOCK_DEPTH = 256
"""A packed panel is less deep where each step reads a new cache line of a, or a is packed."""
_MOST_PANEL_BYTES, _MOST_PANELS_PER_ITEM = 1 << 18, 8
"""The limits on the panels that share a packed strip of a. They must stay in the second cache."""
_ITEMS_PER_THREAD = 4
_ITEMS_THAT_EVEN_OUT = 12
"""With this many items for each thread, it matters little that some get one more."""
_MIN_TILES_PER_ROW_BLOCK = 4
_MIN_SPLIT_DEPTH = 1024
_OPERANDS_PER_PARTIAL = 8
"""A sum is split only while a and b have this many elements for each partial result."""
_FEW_RESULTS = 64
"""With no more results in each group, vectors run along the groups rather than the columns."""

FEW_ROWS = 4
"""Up to this many rows are multiplied as dot products, which pack nothing."""
_LEAST_DOT_DEPTH = 32
"""A shorter dot product spends most of its time on the sum over its lanes."""
_MULTIPLICATIONS_PER_READ = 16
"""Reading an element of b from memory takes as long as these, so fewer rows save no time."""
_COST_OF_GROUPED = 4
"""A multiplication of a depthwise convolution loads both factors, and takes this much longer."""

Bind = Callable[..., NativeJob]
"""From the addresses of a, b, c, the workspace and the epilogue's operands to the job."""


def _dense_in_c(axes: Sequence[Axis]) -> list[Axis]:
    """The axes, with c's strides replaced by row-major ones."""
    return [Axis(x.extent, x.a, x.b, positions(axes[n + 1 :])) for n, x in enumerate(axes)]


class Contraction(NamedTuple):
    """One such product, by the axes of each role."""

    types: Types
    batch: Sequence[Axis]
    rows: Sequence[Axis]
    depth: Sequence[Axis]
    columns: Axis
    """Its stride in a is 0, unless the groups have been put here."""
    borders: Sequence[int] = (0, 0)
    """The origin and the mask of a depthwise convolution's `Borders`, beyond which a is 0. The
    steps of their codes are the rows' strides in b and the depth's in c, which are otherwise 0."""
    swapped: bool = False
    """Whether b is given before a."""

    def prepare(
        self, workspace: Workspace, epilogue: EpilogueNumbers = NO_EPILOGUE, is_packed: bool = False
    ) -> Bind:
        """Chooses the routines, and reserves their scratch.

        With an epilogue, it must write all of a dense c. If `is_packed`, b is what `packing` made.
        """
        height, length, width = positions(self.rows), positions(self.depth), self.columns.extent
        # A long sum with few results, as in a filter gradient, is split along the depth (split-K).
        affordable = (height + width) * length // (_OPERANDS_PER_PARTIAL * height * width)
        splits = max(min(length // _MIN_SPLIT_DEPTH, affordable), 1)
        product = self._simplified()
        if splits == 1 and (product.columns.c == 1 or product.columns.extent == 1):
            job = product._tiled(1, workspace, epilogue, is_packed)
        else:
            job = product._through_partials(splits, workspace, epilogue, is_packed)
        return (lambda b, a, *others: job(a, b, *others)) if self.swapped else job

    def packing(self) -> "Panels | None":
        """How b is packed beforehand, or None if the product reads it as fast where it is."""
        product = self._simplified()
        if self.swapped or product.columns.a or product._is_dot_products():
            return None
        batch, depth = (
            tuple(merged([Axis(x.extent, b=x.b) for x in axes]))
            for axes in (product.batch, product.depth)
        )
        columns = Axis(product.columns.extent, b=product.columns.b)
        return Panels(Contraction(self.types, batch, (), depth, columns))

    def _simplified(self) -> "Contraction":
        batch, rows, depth = merged(self.batch), merged(self.rows), merged(self.depth)
        columns, types = self.columns, self.types
        if batch:
            # In a depthwise convolution only the groups can fill a vector, so they are the columns.
            is_depthwise = columns.extent == 1 and 1 in (batch[-1].a, batch[-1].c)
            few_results = positions(rows) * columns.extent <= _FEW_RESULTS < positions(depth)
            if is_depthwise or (batch[-1].a == 1 and few_results):
                batch, columns = [*batch[:-1], columns], batch[-1]
                types = types._replace(word=types.total) if columns.a else types
        return Contraction(types, batch, rows, depth, columns, self.borders)

    def _is_dot_products(self) -> bool:
        return (
            positions(self.rows) <= FEW_ROWS
            and not self.columns.a
            and len(self.depth) == 1
            and self.depth[0].a == self.depth[0].b == 1
            and self.depth[0].extent >= _LEAST_DOT_DEPTH
        )

    def _through_partials(
        self, splits: int, workspace: Workspace, epilogue: EpilogueNumbers, is_packed: bool
    ) -> Bind:
        """The product writes dense partial results, which are then added up into c's layout."""
        lines, (columns, _, _, step) = [*self.batch, *self.rows], self.columns
        count, first_row = positions(lines), len(self.batch)
        staged = _dense_in_c([*lines, self.columns])
        types, size = self.types._replace(result=self.types.total), splits * count * columns
        partials = workspace.reserve((size * SIZES[types.total],), DataType.UINT8).offset
        product = Contraction(
            types, staged[:first_row], staged[first_row:-1], self.depth, staged[-1], self.borders
        )._tiled(splits, workspace, NO_EPILOGUE, is_packed)
        parts = count_parts(count, size, _MIN_PARTIALS_PER_PART)
        total = sum_of_partials(parts, (splits, count, columns, step), [lines], self.types.result)
        after = [epilogue.over(count * columns)] if epilogue.function else []

        def job(a: int, b: int, c: int, scratch: int, *operands: int) -> NativeJob:
            jobs = [product(a, b, scratch + partials, scratch), total(scratch + partials, c)]
            return NativeJob.joined(jobs + [routine(c, *operands) for routine in after])

        return job

    def _tiled(
        self, splits: int, workspace: Workspace, epilogue: EpilogueNumbers, is_packed: bool
    ) -> Bind:
        sizes, parts = self._blocking(splits)
        scratch = workspace.reserve((threads.count() * sizes.private_bytes,), DataType.UINT8).offset
        arguments = parts, (*sizes, *epilogue), [self.batch, self.rows, self.depth], self.types
        if self.columns.a:
            routine = grouped_product(*arguments, self.columns.a != 1)
        elif self._is_dot_products():
            routine = dot_products(*arguments)
        else:
            routine = tiled_product(*arguments, is_packed)
        return lambda a, b, c, start, *operands: routine(a, b, c, start + scratch, *operands)

    def _blocking(self, splits: int) -> tuple[Blocking, int]:
        """The numbers of a routine, and its parts."""
        word, (columns, step_in_a, column_step, _) = self.types.word, self.columns
        lanes, per_word, word_size = tiles.lanes_of(word), words.depth_of(word), SIZES[word]
        batch, rows, depth = positions(self.batch), positions(self.rows), positions(self.depth)

        # The columns are cut into panels of nearly equal width, and the depth into such blocks.
        needed = -(-columns // lanes)
        panel_count = -(-needed // tiles.max_vectors())
        vectors = -(-needed // panel_count)
        width, height = vectors * lanes, tiles.max_rows(vectors)
        reads_a, step = self._reading_of_a(), self.depth[-1].a if self.depth else 1
        most = (
            MAX_BLOCK_DEPTH if abs(step) == 1 and reads_a == IN_PLACE else _MAX_STRIDED_BLOCK_DEPTH
        )
        steps = -(-depth // per_word)
        split_steps = -(-steps // splits)
        block_steps = -(-split_steps // (lanes * -(-split_steps // most))) * lanes

        # Where a is packed, an item takes several panels, which share each strip of it.
        strip_pitch = block_steps + lanes  # in words, with room for a run's last vector
        panel_bytes, strip, column_blocks = block_steps * width * word_size, 0, panel_count
        if reads_a != IN_PLACE:
            strip = ROWS_PER_STRIP * strip_pitch
            strips = splits * batch * max(rows // ROWS_PER_STRIP, 1)
            column_blocks = _column_blocks(panel_count, panel_bytes, strips)
        per_item = -(-panel_count // column_blocks)
        column_blocks = -(-panel_count // per_item)

        # A thread's scratch has the item's panels, the strip, and the sums of a half type.
        strip_offset = per_item * panel_bytes
        sums_offset = strip_offset + max(strip, lanes * tiles.max_vectors()) * word_size
        has_sums = split_steps > block_steps and self.types.result != self.types.total
        sums = has_sums * (min(rows, MAX_ROWS_PER_ITEM) + REPEATS) * width

        # The rows are cut last, as finely as the threads still need.
        others = splits * batch * column_blocks
        work = batch * max(rows, _MULTIPLICATIONS_PER_READ) * depth * panel_count * width
        work *= _COST_OF_GROUPED if step_in_a else 1
        row_blocks = _row_blocks(rows, height, others, work)
        sizes = Blocking(
            *(splits, batch, row_blocks, column_blocks, panel_count, per_item),
            *(rows, depth, columns, column_step, step_in_a),
            transposes=column_step != 1 and _is_contiguous_in_b(self.depth),
            width=width,
            height=height,
            block_depth=block_steps * per_word,
            # If a is contiguous along its rows, the next tiles read the same cache lines.
            ahead=2 * lanes if self.rows and self.rows[-1].a == 1 else height,
            row_step=self.rows[-1].a if self.rows else 0,
            border_origin=self.borders[0],
            border_mask=self.borders[1],
            reads_a=reads_a,
            is_contiguous=step == 1,
            strip_pitch=strip_pitch * per_word,
            panel_size=(steps + -steps % lanes) * width,
            private_bytes=sums_offset + per_item * sums * word_size,
            strip_offset=strip_offset,
            sums_offset=sums_offset,
            sums_size=sums,
        )
        return sizes, count_parts(others * row_blocks, work, _MIN_MULTIPLICATIONS_PER_PART)

    def _reading_of_a(self) -> int:
        """A strip of a is packed only if its elements are not words already."""
        types, (extent, step, _, _) = self.types, self.depth[-1] if self.depth else Axis(1, 1)
        has_pairs = types.factors == types.multiplied and step == 1 and extent % 2 == 0
        if types.factors == types.word or has_pairs or self.columns.a or self._is_dot_products():
            return IN_PLACE
        return BY_ROWS if step != 1 and self.rows and self.rows[-1].a == 1 else BY_DEPTH


class Panels(NamedTuple):
    """All panels of a b, packed beforehand. They serve any number of rows."""

    product: Contraction
    workspace_size: int = 0

    @property
    def nbytes(self) -> int:
        sizes, _ = self.product._blocking(1)
        return int(sizes.batch * sizes.panels * sizes.panel_size * SIZES[self.product.types.word])

    def jobs(self, weights: int, packed: int, workspace: int) -> list[Job]:
        product = self.product
        sizes, parts = product._blocking(1)
        axes = [product.batch, product.rows, product.depth]
        routine = all_panels(parts, (*sizes, *NO_EPILOGUE), axes, product.types)
        return [routine(0, weights, packed, 0)]


def _is_contiguous_in_b(axes: Sequence[Axis]) -> bool:
    return all(axis.b == positions(axes[n + 1 :]) for n, axis in enumerate(axes))


def _column_blocks(panels: int, panel_bytes: int, strips: int) -> int:
    """The fewest blocks of panels that fit the cache and, times `strips`, keep all threads busy."""
    most = min(max(_MOST_PANEL_BYTES // panel_bytes, 1), _MOST_PANELS_PER_ITEM)
    return min(max(-(-panels // most), _ITEMS_PER_THREAD * threads.count() // strips), panels)


def _row_blocks(rows: int, height: int, others: int, work: int) -> int:
    """The fewest blocks of rows that, times `others` items each, keep all threads busy."""
    count, blocks = threads.count(), -(-rows // (MAX_ROWS_PER_ITEM // height * height))
    most = rows // (_MIN_TILES_PER_ROW_BLOCK * height)
    while work >= 2 * _MIN_MULTIPLICATIONS_PER_PART and blocks < most:
        if not others * blocks % count or others * blocks >= _ITEMS_THAT_EVEN_OUT * count:
            break
        blocks += 1
    return blocks
