"""The text inside files: PDF, office files, archives, e-mail, DICOM and pictures. Every parser runs in the sandbox.

Not read: cover art, the tags in a streamed recording's later chunks, a picture under 24 by 8 pixels, an office file's
fonts, preview and printer settings, the times at which a document was written, and base64 in an id or that a stream
cuts before the file's first few bytes. A redacted file is read again, and is blocked if a match is left.
"""
