"""What to tell someone whose credentials or region object storage has refused."""

import os
import re

# obstore has no error classes for most of these. The paths are those of its credential services.
_ABOUT_CREDENTIALS = re.compile(
    r"\b40[13] [A-Z]|AccessDenied|AccessKey|SignatureDoesNotMatch|(Expired|Invalid)Token"
    r"|/latest/(api/token|meta-data)|/computeMetadata/|/oauth2/|[Cc]redential|token file"
)
_ABOUT_REGION = re.compile(
    r"configured region|AuthorizationHeaderMalformed|IllegalLocationConstraint|PermanentRedirect"
)
_S3_SOURCES = (
    "credentials come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (with AWS_SESSION_TOKEN),"
    " AWS_WEB_IDENTITY_TOKEN_FILE with AWS_ROLE_ARN, or a container's or an instance's role;"
    " ~/.aws/credentials, AWS_PROFILE and SSO are not read, but"
    " `aws configure export-credentials --format env` prints their keys"
)
_GOOGLE_SOURCES = (
    "credentials come from the file in GOOGLE_SERVICE_ACCOUNT or GOOGLE_APPLICATION_CREDENTIALS,"
    " or the instance's service account"
)
_AZURE_SOURCES = (
    "credentials come from AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY or"
    " AZURE_STORAGE_SAS_TOKEN, or a managed identity"
)


def advice(scheme: str, error_text: str) -> str:
    """The end of a message for this error, or "" if it is about something else."""
    is_s3 = scheme.startswith("s3")
    if is_s3 and _ABOUT_REGION.search(error_text):
        return f"; {_region()}: set AWS_REGION to the bucket's"
    if not _ABOUT_CREDENTIALS.search(error_text):
        return ""
    if is_s3:
        return f"; {_S3_SOURCES}; {_region()}"
    return f"; {_GOOGLE_SOURCES if scheme == 'gs' else _AZURE_SOURCES}"


def _region() -> str:
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        if os.environ.get(name):
            return f"{name} makes the region {os.environ[name]}"
    return "without AWS_REGION, the region is us-east-1"
