"""Study designs: the `StudyDesign` enum and one cohort-file reader per design."""
