"""The kinds of sample. Wherever several could serve, the first in the table does."""

from collections.abc import Sequence

from bitsweep.data.kinds.array import ArrayKind
from bitsweep.data.kinds.image import ImageKind
from bitsweep.data.kinds.kind import DrawRequest, LibraryFacts, RawInput, SampleKind
from bitsweep.data.kinds.seeded import SeededKind
from bitsweep.data.kinds.text import TextKind
from bitsweep.data.kinds.window import WindowKind
from bitsweep.data.samples import Samples
from bitsweep.results.inputs import SampleList
from bitsweep.support.errors import require_known

KINDS: list[SampleKind] = [TextKind(), ArrayKind(), WindowKind(), ImageKind(), SeededKind()]


def kind_of_data(path: str | None) -> SampleKind:
    return next(kind for kind in KINDS if kind.reads(path or ""))


def kind_to_draw(request: DrawRequest) -> SampleKind:
    return next(kind for kind in KINDS if kind.fits(request))


def kind_of_raw(library: LibraryFacts, raw: Sequence[RawInput]) -> SampleKind:
    return next(kind for kind in KINDS if kind.takes(library, raw))


def typed_samples(listed: SampleList) -> Samples:
    """Stored samples, in the class that encodes them."""
    if isinstance(listed, Samples):
        return listed
    classes = {kind.samples.model_fields["kind"].default: kind.samples for kind in KINDS}
    require_known("samples.kind", listed.kind, classes)
    return classes[listed.kind](**dict(listed))
