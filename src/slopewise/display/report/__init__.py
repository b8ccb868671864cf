"""`Fit.report`: one HTML page that answers the question first, and needs nothing but a browser."""
