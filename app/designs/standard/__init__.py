"""Time to a first event, with exact or right-censored times: the adapter and the plots."""
