"""Replies in the shapes that S3's API reference gives."""

from collections.abc import Iterator
from pathlib import Path

PROLOG = b'<?xml version="1.0" encoding="UTF-8"?>\n'


def seeds(scratch: Path) -> Iterator[bytes]:
    yield PROLOG + (
        b'<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/"><Prefix/>'
        b"<IsTruncated>true</IsTruncated><NextContinuationToken>a=</NextContinuationToken>"
        b"<Contents><Key>r/a+%C3%A9</Key><LastModified>2030-01-02T03:04:05.000Z</LastModified>"
        b"<ETag>&#34;0f-2&quot;</ETag><Size>12</Size><Owner><ID>1</ID></Owner></Contents>"
        b"<EncodingType>url</EncodingType></ListBucketResult>"
    )
    yield PROLOG + (
        b"<ListMultipartUploadsResult><IsTruncated>true</IsTruncated>"
        b"<NextKeyMarker>r/a</NextKeyMarker><NextUploadIdMarker>7</NextUploadIdMarker>"
        b"<Upload><Key>r/a</Key><UploadId>7</UploadId><Initiated>2030</Initiated></Upload>"
        b"</ListMultipartUploadsResult>"
    )
    yield (
        b" <!-- late --><Error><Code>SlowDown</Code>"
        b"<Message>&lt;&#x1F600;<![CDATA[a<b]]></Message></Error>"
    )
