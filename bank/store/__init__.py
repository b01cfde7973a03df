"""The on-disk format of a bank: its manifest, Zarr arrays and Parquet tables, and the reader."""
