"""Finding secrets and personal data in text, and replacing them before the text is stored anywhere."""
