"""tokenmill turns raw text corpora into sharded token datasets.

In the repository, `pipelines`, `transforms` and `schemas` are links to the folders of those names at its top.
"""
