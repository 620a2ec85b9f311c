"""Limits on input, each set well above real use. docs/operations.md lists them for users."""

BODY_BYTES = 2 * 1024**3
OPTION_BYTES = 16 * 1024**2
IMAGE_FILE_BYTES = 50 * 1024**2
FORM_FIELDS = 10_000

# Compressed input may expand to UNPACKED_RATIO times its size, clamped to the two values below.
UNPACKED_RATIO = 250
MIN_UNPACKED_BYTES = 256 * 1024**2
MAX_UNPACKED_BYTES = 2 * 1024**3
ARCHIVE_MEMBERS = 500_000
TABLE_ROWS = 50_000_000

IOU_THRESHOLDS = 128
MAX_DETECTIONS_VALUES = 16
MAX_DETECTIONS = 1_000_000
AREA_RANGES = 15  # with "all" they fill the 16 bits that mark a box's ranges
RESAMPLES = 20_000
RESAMPLED_VALUES = 100_000_000  # resamples x values, a value for each class
JOB_ATTEMPTS = 3
GATE_RULES = 1_000
PAGE_ITEMS = 1_000
TABLE_PAGE_ROWS = 1_000_000
SLICES = 200
REQUEST_BOXES = 100_000
MATRIX_CELLS = 4_000_000
LABEL_CHARACTERS = 500
REASON_CHARACTERS = 2_000
ANCESTORS = 1_000
METADATA_BYTES = 16 * 1024
METADATA_DEPTH = 20

CLASSES = 100_000
CURVE_POINTS = 200_000_000  # thresholds x recall points, per non-empty class and area range
CROSS_CHECK_POINTS = 50_000_000  # the same, for every class, area range and max_detections value
CROSS_CHECK_CELLS = 100_000_000  # images x classes x area ranges
COORDINATE = 1e15

MASK_SIDE = 65_535
MASK_PIXELS = 2**29 - 1  # pycocotools cannot encode a longer run
POLYGONS = 2_000  # per object
PERIMETER_PIXELS = 4_000_000  # the total perimeter of one object's polygons
TOTAL_PERIMETER_PIXELS = 1_000_000_000
KEYPOINTS = 1_000

OVERLAPPING_PAIRS = 20_000_000  # in each batch of images that the engine matches at once
NMS_COMPARISONS = 5_000_000_000
