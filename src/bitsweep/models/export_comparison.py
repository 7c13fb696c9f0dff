"""Compares an export with its source: on the data, throughout its ranges, and in larger batches."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bitsweep.models import export_check
from bitsweep.models.export_check import Batch, ExportVerdict
from bitsweep.models.exported import Exported, Samples, batch_of
from bitsweep.models.size_search import Sizes, SizeSearch, SizeSpace
from bitsweep.results.model import BATCH_AXIS, ExportCheck, ModelInfo, SizeRange
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import log

_DYNAMIC_BATCH = SizeRange(low=1, high=1024, usual=1)
"""As far as torch's guards are read for a batch that has no range."""
_TRIED_BATCH = 3
_LARGEST_RUN = 64
"""A larger batch may not fit in memory, so from there on a guard is taken at its word."""


def inputs_digest(inputs: Samples) -> str:
    digest = hashlib.sha256()
    for arrays, _ in inputs.batches():
        for array in arrays:
            digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


class Comparison:
    """`run` runs the export, and `ranges` searches its sizes."""

    def __init__(self, exported: Exported, info: ModelInfo, inputs: Samples) -> None:
        self._exported, self._inputs = exported, inputs
        self._space = SizeSpace.of(info, exported.normal, info.batch_near(1))
        self._source = exported.forward
        self._output_shapes: list[tuple[Sizes, list[tuple[int, ...]]]] = []
        self.run = export_check.exact_runner(exported.normal)
        self.ranges = SizeSearch(self._space, self.check_at, exported.suspects)
        self._notes: list[str] = []

    @property
    def compared_sizes(self) -> list[Sizes]:
        """Those at which the export was right so far."""
        return [sizes for sizes, _ in self._output_shapes]

    def first_outputs(self) -> Batch:
        """Of the smallest batch, at the optimal shapes."""
        inputs = self._inputs
        samples = batch_of(inputs.at_optimal_shapes(), self._space.batch)
        try:
            outputs = self.run(samples)
        except BitsweepError as error:
            fix = "Check the data"
            if inputs.is_random:
                fix = "Give valid inputs in an .npz, as dataset.path"
            raise BitsweepError(
                f"{str(error).rstrip('.')}. It ran on {inputs.dataset}. {fix}."
            ) from error
        if not all(isinstance(x, np.ndarray) and x.dtype.kind != "O" for x in outputs):
            raise BitsweepError(
                "An output is a sequence, a map or text. Export the model with tensors of numbers "
                "only."
            )
        if not any(array.size for array in (*samples, *outputs)):
            raise BitsweepError("Every input and output is empty. Give sizes above 0 in shapes.")
        return outputs

    def check_samples(self) -> ExportCheck:
        verdict = self._against_original() or self._against(self._source, self._batches())
        log.info("relative error against the source model: %.2e", verdict.error)
        export_check.require_right(verdict, self._inputs.dataset)
        self._notes += [
            f"output {name!r} stays near zero on {self._inputs.dataset}, so its export is hardly "
            "checked: give data that it responds to"
            for name in verdict.silent
        ]
        return ExportCheck(
            settings={},
            error=verdict.error if np.isfinite(verdict.error) else None,
            checked_on=self._inputs.dataset,
            inputs_digest=inputs_digest(self._inputs),
            notes=self._notes,
        )

    def largest_batch(self) -> int | None:
        """For a dynamic batch: the size up to which it is right, unless it always is."""
        space = self._space
        faults = [self._batch_limit(space.optimal, _TRIED_BATCH)]
        if space.highest != space.optimal:
            faults.append(self._batch_limit(space.highest, 1))
        return min(filter(None, faults), default=None)

    def dynamic_axes(self, optimal: Batch) -> list[dict[int, str]]:
        """Of each output, as the runs that changed a single range showed them."""
        found: list[dict[int, str]] = [{} for _ in optimal]
        for sizes, shapes in self._output_shapes:
            changed = [name for name, _ in sizes.items() - self._space.optimal.items()]
            if len(changed) != 1 or BATCH_AXIS in changed:
                continue
            for axes, array, shape in zip(found, optimal, shapes, strict=True):
                for axis, size in enumerate(array.shape):
                    if shape[axis : axis + 1] != (size,):
                        axes[axis] = changed[0]
        return found

    def _batches(self) -> Iterable[Batch]:
        return (arrays for arrays, _ in self._inputs.batches())

    def _against(self, source: export_check.Forward, batches: Iterable[Batch]) -> ExportVerdict:
        normal, tolerance = self._exported.normal, self._exported.tolerance
        return export_check.compare_outputs(normal, self.run, source, batches, tolerance)

    def _against_original(self) -> ExportVerdict | None:
        """A file that came quantized is the source from here on, if it can be."""
        if (original := self._exported.original) is None:
            return None
        try:
            runner = export_check.original_runner(original)
            verdict = self._against(runner, self._batches())
            if not export_check.may_saturate(original):
                self._source = runner
            if self._source is runner or not verdict.fault:
                return verdict
            reason = "ONNX Runtime's integer sums saturate on this CPU"
        except BitsweepError as error:
            log.info("%s", error)
            reason = "ONNX Runtime cannot run it"
        self._notes.append(
            f"is checked against bitsweep's QDQ form of the file, not the file itself, as {reason}"
        )
        return None

    def check_at(self, sizes: Sizes) -> None:
        log.info("comparing with the source model at %s", sizes)
        verdict = self._against(self._source, [self._space.inputs_at(self._inputs, sizes)])
        if verdict.fault:
            raise BitsweepError(f"Its export differs from the source there: {verdict.fault}.")
        self._output_shapes.append((sizes, verdict.shapes))

    def _batch_limit(self, lengths: Sizes, reach: int) -> int | None:
        def check(sizes: Sizes) -> None:
            if sizes[BATCH_AXIS] <= _LARGEST_RUN:
                self.check_at(sizes)
            elif not self._exported.was_traced_for(sizes):
                raise BitsweepError("torch traced the module for other batches.")

        held = {name: SizeRange(low=size, high=size, usual=size) for name, size in lengths.items()}
        ranges = {**held, BATCH_AXIS: _DYNAMIC_BATCH}
        space = replace(self._space, ranges=ranges, reach={BATCH_AXIS: reach})
        if not (fault := SizeSearch(space, check, self._exported.suspects).fault()):
            return None
        log.info("at %s: %s", fault.sizes, fault.cause)
        return fault.sizes[BATCH_AXIS] - 1
