"""Print requirements that hold each dependency at its floor, beside what the tests need."""

import tomllib
from itertools import chain
from pathlib import Path

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
project, groups = settings["project"], settings["dependency-groups"]

for needed in chain(project["dependencies"], *project["optional-dependencies"].values()):
    # An old PyTorch is gigabytes of CUDA, and only the peers' tests use Spark.
    if not needed.startswith((project["name"], "pyspark", "torch")):
        print(needed.replace(">=", "=="))
for tool in groups["demo"] + groups["test"]:
    if isinstance(tool, str) and "boto" not in tool:
        print(tool)
print("aiobotocore[boto3]==2.22.0")  # The oldest s3fs needs an older one than the test group's.
