"""The records that a saved file may hold, under the names that it gives them.

These names and the records' fields are the file format: see docs/file-format.md.
"""

from streamscale import graph as op
from streamscale.fitting.fitted import Fit, FittedUse, Settings
from streamscale.fitting.incremental.ledger import Ledger
from streamscale.graph.expression.formula import Term
from streamscale.io.source import TableVersion
from streamscale.stats import ByKey, kinds
from streamscale.stats.comoments import Comoments
from streamscale.stats.dates import DateFormats, DateFormatsOf
from streamscale.stats.moments import Extrema, Moments, Tally
from streamscale.stats.quantiles.centroids import Centroids
from streamscale.stats.quantiles.tdigest import TDigest
from streamscale.stats.vocabulary import Vocabulary
from streamscale.stats.weights import Weights

SINCE_VERSION_1: dict[str, type] = {
    "Settings": Settings,
    "Ledger": Ledger,
    "Tally": Tally,
    "Moments": Moments,
    "Extrema": Extrema,
    "TDigest": TDigest,
    "Centroids": Centroids,
    "Vocabulary": Vocabulary,
    "Affine": op.Affine,
    "Keyed": op.Keyed,
    "Stretch": op.Stretch,
    "Clamp": op.Clamp,
    "Fill": op.Fill,
    "SignedLog": op.SignedLog,
    "Interpolate": op.Interpolate,
    "Probit": op.Probit,
    "Bucket": op.Bucket,
    "Lookup": op.Lookup,
    "Indicators": op.Indicators,
}
RECORDS: dict[str, type] = SINCE_VERSION_1 | {
    "Fit": Fit,
    "Use": FittedUse,
    "Graph": op.Graph,
    "Node": op.Node,
    "Map": op.Map,
    "Project": op.Project,
    "RowNorm": op.RowNorm,
    "Formula": op.Formula,
    "Term": Term,
    "RowExpression": op.RowExpression,
    "Nullify": op.Nullify,
    "HashCode": op.HashCode,
    "Join": op.Join,
    "Copy": op.Copy,
    "Fold": op.Fold,
    "FoldMap": op.FoldMap,
    "DateParts": op.DateParts,
    "DateFormats": DateFormats,
    "DateFormatsOf": DateFormatsOf,
    "Bend": op.PowerTransform,
    "Groups": op.Groups,
    "Round": op.Round,
    "Comoments": Comoments,
    "Weights": Weights,
    "TableVersion": TableVersion,
    "ByKey": ByKey,
    "TallyOf": kinds.TallyOf,
    "MomentsOf": kinds.MomentsOf,
    "ExtremaOf": kinds.ExtremaOf,
    "DigestOf": kinds.DigestOf,
    "VocabularyOf": kinds.VocabularyOf,
    "ComomentsOf": kinds.ComomentsOf,
}
