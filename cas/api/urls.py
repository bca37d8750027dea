from django.urls import path

from cas.api.blobs import BlobView, DownloadView

urlpatterns = [
    path("blobs/<str:pool>/<str:digest>", BlobView.as_view()),
    path("batch/download", DownloadView.as_view()),
]
