"""The probe pass and the table that it fills."""
