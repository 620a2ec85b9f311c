from pathlib import Path

ROOT = Path(__file__).parents[2]
CASES = ROOT / "api_tests" / "cases"
EXAMPLES = ROOT / "examples"
PUBLIC_DATA_DIRECTORY = ROOT.parent / "shared" / "real"
