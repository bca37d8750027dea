from django.urls import path

from sciencediscovery.exchange.api.oci_views import ExportView, ImportView
from sciencediscovery.exchange.api.transcript_views import TranscriptView

urlpatterns = [
    path("runs/<str:run>/oci", ExportView.as_view()),
    path("imports/oci", ImportView.as_view()),
    path("transcripts", TranscriptView.as_view()),
]
