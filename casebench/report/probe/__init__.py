"""The probe's tables, chart and page section."""
