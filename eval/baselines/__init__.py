"""The models that SurvPFN is compared with."""
