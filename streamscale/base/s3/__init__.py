"""Reaching S3. s3fs finds the credentials, and every other library is handed those."""
