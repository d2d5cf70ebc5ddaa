"""The text inside files: PDF, office files, archives, e-mail, DICOM and pictures. Every parser runs in the sandbox."""
